"""Made-up results with the shapes that real ones have."""

import base64
import io

import numpy as np
from PIL import Image, ImageChops

from harness.core.result import (
    Allowance,
    CaseResult,
    Explanation,
    Figures,
    Finding,
    Location,
    Point,
    Result,
    Setup,
    StageSummary,
)
from harness.core.trace import Logprobs

WORDS = "The image shows a red stop sign on a quiet street , with trees and an old gate behind it ."
TOKENS = {index: f" {word}" for index, word in enumerate(WORDS.split())} | {21: "\n"}
ALLOWED = 0.002


def data_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def pictures():
    ramp, disc = Image.linear_gradient("L").resize((96, 96)), Image.radial_gradient("L").resize((96, 96))
    first, second = Image.merge("RGB", (ramp, disc, disc)), Image.merge("RGB", (disc, disc, ramp))
    images = {"stop_sign": first, "cherry_blossom": second, "gap": ImageChops.difference(first, second)}
    return {name: data_url(image) for name, image in images.items()}


def make_case(name, error, *, image=None, factor=None, length=32, seed=0):
    """A case whose worst error is `error`. The reference's rows are longer than the candidate's."""
    random = np.random.default_rng(seed)
    errors = 10 ** random.uniform(-3, 0, length)
    errors *= error / errors.max()
    ids = [position % len(TOKENS) for position in range(length)]
    values = -(np.arange(6) + random.uniform(0.1, 0.9, (length, 6))).astype(np.float32)
    tops = (np.array(ids)[:, None] + np.arange(6)) % len(TOKENS)
    text = "".join(TOKENS[token] for token in ids)
    return CaseResult(
        name,
        verdict="different" if error > ALLOWED else "equivalent",
        stage="model" if error > ALLOWED else None,
        prompt="What is in this picture?" if image else "Describe a street.",
        images=[image] if image else [],
        size_factor=factor,
        thumbnails=[image] if image else [],
        reference_text=text,
        candidate_text=text,
        mean_error=float(errors.mean()),
        worst_error=error,
        token_ids=ids,
        errors=errors,
        reference_top=Logprobs(tops, values),
        candidate_top=Logprobs(tops[:, :5], (values[:, :5] - errors[:, None]).astype(np.float32)),
    )


def make_result(cases, model="org/my-model"):
    differing = [index for index, case in enumerate(cases) if case.verdict == "different"]
    errors = np.concatenate([case.errors for case in cases])
    result = Result(
        model,
        verdict="different" if differing else "equivalent",
        stage="model" if differing else None,
        dtype="float32",
        family="llava",
        reference=Setup("transformers", "5.19.0", "float32", "cpu", model, settings={"rope_theta": 1e5}),
        candidate=Setup("vllm", "0.32.0", "float32", "cpu", model, settings={"rope_theta": 1e4}),
        allowance=Allowance(0.0002, ALLOWED, "measured", "Twenty times the noise of rounding.", 1e-5),
        figures=Figures(
            positions=len(errors),
            over=int((errors > ALLOWED).sum()),
            mean=errors.mean(),
            p99=np.sort(errors)[int(0.99 * len(errors))],
            worst=errors.max(),
            top1_agreement=0.97,
            kl=0.004,
            detectable=0.0002,
        ),
        findings=[
            Finding("model", "Logprobs differ.", index, int(cases[index].errors.argmax()), size, ALLOWED)
            for index in differing
            for size in [cases[index].worst_error]
        ],
        command=f"vllm-parity check {model}",
        seconds=41.5,
        cases=cases,
        tokens=dict(TOKENS),
        pictures=pictures(),
    )
    for stage in ("prompt", "pixels", "sampling"):
        result.stages[stage] = StageSummary("same", len(cases))
    result.stages["model"] = StageSummary("differs" if differing else "same", len(cases), len(differing))
    return result


def explained():
    """Two images at three sizes and a text-only case, with a fault placed in a decoder layer."""
    sizes = {"cherry_blossom": (2e-5, 9e-4, 0.01), "stop_sign": (4e-5, 0.09, 1.06)}
    cases = [
        make_case(f"{image} x{factor}", error, image=image, factor=factor, seed=int(factor * 8) + len(image))
        for image, errors in sizes.items()
        for factor, error in zip((0.25, 0.5, 1.0), errors, strict=True)
    ]
    result = make_result([*cases, make_case("text only", 3e-5)])
    result.findings[-1].causes = ["It shows only at size factors above 0.25."]
    result.location = Location("decoder", 2, "attention")
    places = [Location("decoder", layer, block) for layer in range(8) for block in ("attention", "mlp")]
    points = [
        Point(
            f"layer {place.layer} {place.block}",
            place,
            (2e-7 if index < 4 else 0.01) * (index + 1),
            1e-5 * (index + 1),
            f"model.layers.{place.layer}.{place.block}",
            f"language_model.layers.{place.layer}.{place.block}",
        )
        for index, place in enumerate(places)
    ]
    result.explanation = Explanation(
        "The error jumps in the attention of decoder layer 2, at image positions.",
        case=5,
        points=points,
        first=4,
        evidence=["rope_theta is 100000 for the reference and 10000 for the candidate."],
        reproduce="vllm-parity check org/my-model --size-factors 1 --max-tokens 1",
        bug_report="### vLLM differs from Transformers\n\nFirst in `decoder` layer 2.",
    )
    return result


def many(count, length=64):
    """Errors rise with the index, so the last case is the worst."""
    errors = np.geomspace(1e-6, 1, count).tolist()
    cases = [
        make_case(f"case {n:04}", error, image="stop_sign", factor=(n % 4 + 1) / 4, length=length, seed=n)
        for n, error in enumerate(errors)
    ]
    for index, case in enumerate(cases):
        case.images = [f"photo {index // 4}"]
    return make_result(cases)
