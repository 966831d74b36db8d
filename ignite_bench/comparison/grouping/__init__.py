"""`--by`: results arranged by host, by date or by a tag, instead of by setting."""
