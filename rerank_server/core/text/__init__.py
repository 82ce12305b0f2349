"""Models that read text: bi-encoders, cross-encoders and DSSM, exported once and served without torch."""
