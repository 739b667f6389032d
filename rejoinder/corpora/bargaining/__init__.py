"""The data of negotiation (Lewis et al. 2017): its scenarios, and a synthetic corpus of them."""
