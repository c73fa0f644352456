//! What Tenon asks of a cloud.
