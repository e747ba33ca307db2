"""What a checkpoint calls each of a model's tensors. The defaults are Llama's."""

import msgspec


class Names(msgspec.Struct, frozen=True):
    """Where a checkpoint keeps each part, without `.weight` or `.bias`. A part with no name is absent.

    Matrices that we stack have a name each, or one name if they are stored stacked. A name that is marked
    "whole" is that of one tensor, and nothing is added to it.
    """

    embeddings: str = "model.embed_tokens"
    positions: str = ""
    token_types: str = ""
    embedding_norm: str = ""
    final_norm: str = "model.norm"
    head: str = "lm_head"
    # What each layer's own input is made from: a table, a projection of the embeddings, and its norm.
    layer_inputs: tuple[str, ...] = ()
    layer: str = "model.layers"

    # The rest lie within a layer. These two norms surround its mixer, whether that is attention or not.
    before_attention: str = "input_layernorm"
    after_attention: str = ""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()  # of queries, and of keys
    sinks: str = ""  # whole
    attention_out: str = "self_attn.o_proj"

    recurrent_in: tuple[str, ...] = ()
    convolution: str = ""
    recurrent_out: str = ""
    delta_gates: tuple[str, ...] = ()  # the projections for how much to write, and for the time step
    decay: str = ""  # whole
    time_step_bias: str = ""  # whole
    delta_norm: str = ""

    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_gate: str = ""  # weighs an MLP that is a shared expert

    router: str = "mlp.gate"
    choice_bias: str = ""  # whole; it is added to the scores to choose experts, but not to weigh them
    expert_scales: str = ""  # whole
    experts: str = "mlp.experts"  # The next two come after this and an expert's number.
    expert_up: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    # Where the experts and the MLP are normed apart: after the MLP, before the experts, and after them.
    branch_norms: tuple[str, ...] = ()
    router_norm: str = ""  # whole

    # What takes in the layer's own input: a gate, a projection, and the norm after that.
    layer_input: tuple[str, ...] = ()
    layer_scale: str = ""  # whole; one number, which multiplies the layer's result
