"""The work behind the make targets: execute the notebooks, and measure and verify their records."""
