"""Guesses a sequence's next tokens, so that one pass over the weights can give several.

Nothing here can change a result. The step draws every token as it would have alone, and a draft only says
which positions it computes ahead (see sampling/verification.py). So guesses may be wrong, and timing may
decide how many are tried.

    forced by a grammar ─┐
    look_up.py ──────────┼─▶ proposals.py ─▶ choice.py ─▶ the step ─▶ costs.py
    draft_model.py ──────┘   each with its   those worth              what more rows
                             chance          their rows               have cost

speculator.py runs these in order. chances.py learns how often each kind of guess is right.
On a GPU, waiting.py decides which steps can have drafts at all.
"""
