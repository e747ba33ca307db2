// Whatever a model, a user or a server wrote enters the page as text, never as markup.

export const $ = (id) => document.getElementById(id);

export function make(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}
