"""Gymnasium environments over tokens and over utterances."""
