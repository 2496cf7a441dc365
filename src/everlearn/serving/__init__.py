"""The HTTP server. It imports torch only for a model directory."""
