"""Names the places in a model where activations are taken. Both the models and the store use these names."""

Point = tuple[str, int]  # component, layer
COMPONENTS = ("resid", "attn", "attn_out", "mlp_out")
OUTPUTS = ("logprob", "entropy")  # one number for each token, from the output head
