"""Plans for the Triton back end. Nothing here imports Triton."""
