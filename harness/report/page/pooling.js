// A pooling model writes nothing, so a case shows both sides' outputs in brief.

function pooledOutputs({ names }, { reference_text: reference, candidate_text: candidate }) {
  const side = (name, text) => text !== null && titled(`${name} gives`, html("pre", {}, text));
  return html("div", { class: "pair" }, side(names[0], reference), side(names[1], candidate));
}
