"""What a traced function does: which rows and which parameters each of its values reads."""
