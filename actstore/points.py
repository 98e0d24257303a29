"""The places in a model where activations are taken."""

Point = tuple[str, int]  # component, layer
COMPONENTS = ("resid", "attn", "attn_out", "mlp_out")
OUTPUTS = ("logprob", "entropy")  # one number for each token, from the output head
