// A thing matches if it has every word of the search. A word matches the start of a word, and a short one only all of it.

const words = (text) => ` ${text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ")} `;
const searchable = (...texts) => words(texts.flat().filter(Boolean).join(" "));
let needles = [];

function setSearch(text) {
  needles = text.split(/\s+/).map((word) => words(word).trim()).filter(Boolean)
    .map((word) => ` ${word}${word.length <= 2 ? " " : ""}`);
}

const matches = (thing) => needles.every((needle) => thing.text.includes(needle));
const matching = (things) => (needles.length ? things.filter(matches) : things);
