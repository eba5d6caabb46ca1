"""Source models. Each framework is one folder, and one row of the table in `table.py`."""
