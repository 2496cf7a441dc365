"""Self-contained HTML reports of an evaluation and of an audit."""
