"""How ranks share what they learn. Each strategy is one file and one row of the table in strategies.py."""
