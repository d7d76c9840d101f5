"""Speculative decoding: proposing draft tokens for the next step to verify.

Draft tokens change how many tokens a step yields, and never which ones.
"""
