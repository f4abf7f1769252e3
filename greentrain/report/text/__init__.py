"""What a report says about its figures, in words that every format shares."""
