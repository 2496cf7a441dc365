"""Finding, decoding, caching and augmenting images."""
