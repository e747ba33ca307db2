"""From logits to tokens, logprobs and beam candidates.

Each row of logits goes through these stages. The middle column is shared by every backend, so that the host
and the GPU differ only in the arithmetic over the vocabulary.

                                 what the row asks for    applied on the host     and on the GPU
    biases, penalties, masks     adjustments.py           host_adjustments.py     `adjust_logits`
    temperature, top-k, top-p    its settings             drawing.py              `draw`
    logprobs                     logprobs.py              host_logprobs.py        `draw`
    beam candidates              beams.py                 host_beams.py           `DeviceSampler`

A new sampling field starts in SamplingParams, and api/inputs/settings.py puts it in the row's SETTINGS.

- If it biases or bans some tokens, or allows only some, add it to `list_edits` or `list_allowed` in
  adjustments.py, and have it set `adjusts_logits`. Every backend then has it.
- If it is a new formula, write it in `_penalised` or `_filter`. Each has a twin of the same name in
  backends/gpu/kernels/sampling.py, which gets its numbers from backends/gpu/sampling_inputs.py.
- Either way, add it to tools/check/reference.py, the plain sampler that `ringmill check` compares with.
"""
