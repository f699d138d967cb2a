# The paper's exact attention, with no offset and no extra loss. Give it after another config.
model:
  evidence_offset: none
objective:
  vacuity: none
