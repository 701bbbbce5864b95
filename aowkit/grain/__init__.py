"""The grain mark: secret signs added to the item vectors of any model that scores state(history) . table[item]."""
