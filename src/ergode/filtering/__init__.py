"""The hidden state behind noisy data: exact filters and particle filters, on arrays."""
