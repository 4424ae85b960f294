"""The one way to hold pictures out: copies of a picture, and the rows of a group, stay on one side."""
