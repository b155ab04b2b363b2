"""The Triton back end. Importing any module of it imports Triton."""
