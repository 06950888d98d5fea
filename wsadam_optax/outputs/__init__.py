"""Output rules, which keep the point that a guarantee is about, and `eval_params`."""
