"""The means to show a result, whatever it is: terminal tables, HTML, plots and JSON."""
