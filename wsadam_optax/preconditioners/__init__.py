"""Stages that turn gradients into a direction and publish their `Metric`."""
