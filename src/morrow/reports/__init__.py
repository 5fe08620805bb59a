"""Tables, plots and pages, shared by the terminal and the web."""
