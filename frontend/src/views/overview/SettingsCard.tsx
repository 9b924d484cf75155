import { Card } from "../../components/Card";
import { SourceTag } from "../../components/values";
import type { RunReport } from "../../report";

export function SettingsCard({ settings }: { settings: RunReport["settings"] }) {
  const known = Object.entries(settings);
  if (known.length === 0) return null;
  return (
    <Card title="Settings" scope="as far as the run's files show them">
      <dl class="settings">
        {known.map(
          ([name, setting]) =>
            setting && (
              <div key={name}>
                <dt class="muted">{name}</dt>
                <dd>
                  {setting.value} <SourceTag source={setting.source} />
                </dd>
              </div>
            ),
        )}
      </dl>
    </Card>
  );
}
