"""The model classes and top-level calls: they validate, delegate and label."""
