"""Tables: their cells, their columns, and the problem that they make."""
