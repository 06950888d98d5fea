"""What every layer shares: state nodes, pytree arithmetic, control flow and checks."""
