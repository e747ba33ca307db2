"""From logits to tokens, logprobs and beam candidates.

Each row of logits goes through these stages. The middle column is shared by every backend, so that the host
and the GPU differ only in the arithmetic over the vocabulary.

                                 what the row asks for    applied on the host     and on the GPU
    biases, penalties, masks     adjustments.py           host_adjustments.py     `adjust_logits`
    temperature, top-k, top-p    its settings             drawing.py              `draw`
    logprobs                     logprobs.py              host_logprobs.py        `draw`
    beam candidates              beams.py                 host_beams.py           `DeviceSampler`

On the host, verification.py then decides which of a step's drafted tokens stand.

"Adding a sampling field" in docs/architecture.md lists all that a new field touches.
"""
