"""The HTML page and the table that show one run or compare several."""
