// The response's text. Each token's underline shows the model's target probability there.
"use strict";

function renderText(page, response) {
  const { index, view } = page;
  const tokenNodes = response.tokens.flatMap((token, tokenIndex) => {
    const position = tokenIndex + 1;
    const offset = Math.min(Math.max(view.offset, 3), index.offsets, position);
    const [, leadingSpace, text] = token.match(/^( ?)(.*)$/s);
    const onclick = () => page.navigate({ anchor: position - offset, offset }, { scroll: true });
    const span = createElement("span", { class: "word", onclick }, escapeNewlines(text));
    span.classList.toggle("hedge", response.hedges.includes(position));
    span.classList.toggle("target", position === response.targetPosition);
    if (response.mass.length) {
      const targetProbability = response.mass[tokenIndex];
      span.style.setProperty("--target-probability", `${100 * targetProbability}%`);
      span.title = `Token ${position}: next-token probability ${targetProbability}`;
    }
    return [leadingSpace, span];
  });
  getElement("prompt").textContent = response.prompt;
  getElement("text").replaceChildren(...tokenNodes);

  const diagonals = response.events.filter(({ extent }) => extent);
  const links = diagonals
    .sort((a, b) => a.anchor - b.anchor)
    .map((event) =>
      createEventLink(page, event, `${index.kinds[event.kind]} ${formatEventSpan(event)}`),
    );
  const focusedIndex = [...getElement("diagonals").children].indexOf(document.activeElement);
  getElement("diagonals").replaceChildren(...(links.length ? links : ["none"]));
  links[focusedIndex]?.focus({ preventScroll: true });
}
