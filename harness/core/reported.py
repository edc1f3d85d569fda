"""The names under which the workers report an engine's settings, and the judge reads them."""

CONFIG = "config"
"""The whole config, as `harness.engines.worker.configs` describes it."""
PROCESSOR = "processors"
"""All settings of the processors of images, video and audio, each under a dotted path."""
PIXEL_SETTINGS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
"""Those of an image processor that change the values of its pixels, and not how many there are."""

KEYS_OF = {
    "vocabulary": ("vocab_size",),
    "rope theta": ("rope_theta",),
    "rope scaling": ("rope_scaling",),
    "norm epsilon": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    "window": ("sliding_window",),
    "activation": ("hidden_activation", "hidden_act", "activation_function"),
    "attention soft cap": ("attn_logit_softcapping",),
    "logit soft cap": ("final_logit_softcapping",),
    "vision activation": ("hidden_act",),
    "vision feature layer": ("vision_feature_layer",),
}
"""For each setting that has a name of ours, the keys that configs have for it."""
