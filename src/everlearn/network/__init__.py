"""The network: `head ∘ C ∘ F`, with one linear head for each task."""
