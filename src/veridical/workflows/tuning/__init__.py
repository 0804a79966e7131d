"""Fine-tunes a transformers depth model against a failure mode, and audits the result."""
