"""The step size, and the wrappers that project a step or take a proximal one."""
