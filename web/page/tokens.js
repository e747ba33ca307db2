// Reads tokens out of a choice's logprobs, and tells where their characters begin and end.
//
// A token is { name, logprob, bytes, others }, where `others` holds pairs of a name and a logprob.

const segmenter = new Intl.Segmenter();

// Gives the logprobs of either route in one shape.
export function tokensIn({ logprobs }) {
  if (!logprobs) return [];
  if (logprobs.content) {
    return logprobs.content.map(({ token, logprob, bytes, top_logprobs }) => ({
      name: token,
      logprob,
      bytes,
      others: top_logprobs.map((other) => [other.token, other.logprob]),
    }));
  }
  return logprobs.tokens.map((name, at) => ({
    name,
    logprob: logprobs.token_logprobs[at],
    bytes: bytesOf(name),
    others: Object.entries(logprobs.top_logprobs[at]),
  }));
}

// The logprob of these tokens coming one after another.
export function jointLogprob(tokens) {
  return tokens.reduce((sum, token) => sum + token.logprob, 0);
}

export function textOf(tokens, options = {}) {
  const bytes = Uint8Array.from(tokens.flatMap((token) => token.bytes));
  return new TextDecoder().decode(bytes, options);
}

// A streaming decoder holds back an unfinished character, and a plain one writes a placeholder for it.
export function endsInsideCharacter(tokens) {
  return textOf(tokens, { stream: true }) !== textOf(tokens);
}

// Whether `after` starts with more of the last character of `before`, as an accent or half of a flag does.
export function continuesCharacter(before, after) {
  const character = segmenter.segment(before + after).containing(before.length);
  return character !== undefined && character.index < before.length;
}

function bytesOf(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return [...new TextEncoder().encode(name)];
  const hexPairs = name.split("\\x").slice(1);
  return hexPairs.map((hex) => parseInt(hex, 16));
}
