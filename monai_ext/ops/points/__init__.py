"""Neighbor search, sampling and normal estimation for point clouds and triangle meshes."""
