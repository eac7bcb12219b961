# promtool test rules alerts.test.yml
#
# Each series is healthy for an hour, and then goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="certmine"}', values: 1x60 0x120 }
      - { series: 'certmine_attention{kind="certificate_expiring"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="certificate_revoked"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="ca_expiring"}', values: 0x60 1x120 }
      - { series: 'certmine_crl_expiry_timestamp_seconds{ca="main"}', values: 3600x180 }
      - { series: 'certmine_attention{kind="deployment_failed"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="group_halted"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="order_failing"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="agent_silent"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="agent_conflict"}', values: 0x60 1x120 }
      - { series: 'certmine_attention{kind="request_pending"}', values: 0x60 1x120 }
      - { series: 'certmine_sign_requests_total{outcome="failed"}', values: 0x60 1+1x120 }
      - { series: 'certmine_upkeep_failures_total', values: 0x60 1+1x120 }
      - { series: 'certmine_survey_timestamp_seconds', values: 0+60x60 3600x120 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 55m
        exp_samples: []
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 150m
        exp_samples:
          - { labels: '{alertname="CertmineDown", severity="critical"}', value: 1 }
          - { labels: '{alertname="CertmineCertificateExpiring", severity="critical"}', value: 1 }
          - { labels: '{alertname="CertmineRevokedCertificateInPlace", severity="critical"}', value: 1 }
          - { labels: '{alertname="CertmineCaExpiring", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineCrlExpired", severity="critical"}', value: 1 }
          - { labels: '{alertname="CertmineDeploymentFailed", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineGroupHalted", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineOrderFailing", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineAgentSilent", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineAgentConflict", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineApprovalWaiting", severity="info"}', value: 1 }
          - { labels: '{alertname="CertmineSigningFails", severity="critical"}', value: 1 }
          - { labels: '{alertname="CertmineUpkeepFails", severity="warning"}', value: 1 }
          - { labels: '{alertname="CertmineMetricsStale", severity="warning"}', value: 1 }

  # A master that is no longer scraped at all.
  - interval: 1m
    alert_rule_test:
      - alertname: CertmineDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: certmine, severity: critical }
            exp_annotations:
              summary: "The master does not answer, so no certificate is renewed."
