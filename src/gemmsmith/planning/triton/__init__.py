"""Plans for the Triton back end."""
