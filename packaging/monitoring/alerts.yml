# Alert rules for Prometheus. They expect the master to be scraped as the job "certmine".
groups:
  - name: certmine
    rules:
      - alert: CertmineDown
        expr: up{job="certmine"} == 0 or absent(up{job="certmine"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The master does not answer, so no certificate is renewed."
      - alert: CertmineCertificateExpiring
        expr: certmine_attention{kind="certificate_expiring"} > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "A certificate in use is near its end and has no replacement; see `certmine status`."
      - alert: CertmineRevokedCertificateInPlace
        expr: certmine_attention{kind="certificate_revoked"} > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "A host still has a revoked certificate in place; see `certmine status`."
      - alert: CertmineCaExpiring
        expr: certmine_attention{kind="ca_expiring"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A CA is near its end; `certmine status` names it, and `certmine ca rotate` replaces it."
      - alert: CertmineCrlExpired
        expr: certmine_crl_expiry_timestamp_seconds < time()
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The CRL of {{ $labels.ca }} has expired, so services that check it refuse every client."
      - alert: CertmineDeploymentFailed
        expr: certmine_attention{kind="deployment_failed"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A host cannot put a certificate or a bundle in place; see `certmine status`."
      - alert: CertmineOrderFailing
        expr: certmine_attention{kind="order_failing"} > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "An order at an outside CA has failed or is held up; see `certmine status`."
      - alert: CertmineGroupHalted
        expr: certmine_attention{kind="group_halted"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A failure has halted a reload group; see `certmine group list`."
      - alert: CertmineAgentSilent
        expr: certmine_attention{kind="agent_silent"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "An agent has been away for longer than `silent_after`; see `certmine status`."
      - alert: CertmineAgentConflict
        expr: certmine_attention{kind="agent_conflict"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Two keys claim one agent's ID; see `certmine status`."
      - alert: CertmineApprovalWaiting
        expr: certmine_attention{kind="request_pending"} > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "A request waits for an operator; see `certmine request list`."
      - alert: CertmineSigningFails
        expr: increase(certmine_sign_requests_total{outcome="failed"}[15m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The master fails to sign; its log says why."
      - alert: CertmineUpkeepFails
        expr: increase(certmine_upkeep_failures_total[90m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The master fails to renew its certificate, sign a CRL or prune its store; its log says why."
      - alert: CertmineMetricsStale
        expr: time() - certmine_survey_timestamp_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The master cannot survey the fleet, so the other alerts are blind; its log says why."
