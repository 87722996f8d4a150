"""What runs a model's weights. Each package here is the only code that knows its runtime."""
