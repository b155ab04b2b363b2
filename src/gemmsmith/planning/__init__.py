"""What every back end plans with: `Schedule`, GPU descriptions, grids and the one search."""
