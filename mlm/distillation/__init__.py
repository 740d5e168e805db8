"""Teachers, students and their losses."""
