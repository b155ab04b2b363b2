"""The Triton back end. Only `backend`, `source` and `planning` can be imported without Triton."""
