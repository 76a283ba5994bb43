"""Conversion of edge tables and matrices to tiled graph stores."""
