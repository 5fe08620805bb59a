"""One question to one Forecast."""
