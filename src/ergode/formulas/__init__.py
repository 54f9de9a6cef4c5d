"""Numbers, strings and Python functions become expressions here, and together a model's equations."""
