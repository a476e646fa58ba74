// Keeps a live page up to date. Each second it asks for what is new. Now and then it has the whole run read again, for
// the findings, the heat map and the tree.

const NEWS_MS = 1000;
const ENDED_NEWS_MS = 5000;
const NEWS_PATIENCE_MS = 5000;
const WAITS_PER_READING = 100; // so that reading whole runs takes a hundredth of a core

class Live {
  marks = {};
  alarms = [];
  seenAlarms = 0;
  title = document.title;
  reading = { isUnderWay: false, isWanted: true, endedAt: 0, took_ms: 0 };

  start() {
    byId("banner").onclick = () => {
      this.seenAlarms = this.alarms.length;
      this.announce();
      (byId("alarms") ?? byId("where")).scrollIntoView();
    };
    setInterval(() => this.showAge(), 1000);
    this.poll();
  }

  async poll() {
    try {
      const node = shownNode.name;
      const asked = { marks: JSON.stringify(this.marks), step: tail.firstOpenStep(run?.last_step ?? 0), node: node ?? "" };
      const news = JSON.parse(await ask(`news?${new URLSearchParams(asked)}`, NEWS_PATIENCE_MS));
      await pointerIsUp();
      this.take(news, node);
      complain(this.readingError);
      this.readIfDue();
      if (run && shownNode.history === null && !shownNode.isLoading) loadHistory().catch(complain); // after an outage
    } catch (error) {
      complain(error);
    }
    setTimeout(() => this.poll(), this.news?.state === "finished" ? ENDED_NEWS_MS : NEWS_MS);
  }

  take(news, node) {
    const changed = (table) => JSON.stringify(news.marks[table]) !== JSON.stringify(this.marks[table]);
    const hasEnded = this.news && (news.state !== this.news.state || news.outcome !== this.news.outcome);
    const hasNewAlarm = news.alarms?.length > this.alarms.length;
    this.isStale ||= Object.keys(news.marks).some(changed);
    this.reading.isWanted ||= hasEnded || news.is_far_behind || changed("nodes") || (hasNewAlarm && this.reading.took_ms < 2000);
    if (!this.news) this.seenAlarms = news.alarms.length;
    // Until the whole run has been read, its rows are not asked for.
    this.marks = run ? news.marks : { alarms: news.marks.alarms, nodes: news.marks.nodes };
    this.news = news;
    this.alarms = news.alarms ?? this.alarms;
    this.newestAt = Date.now() - 1000 * news.age_s;
    showSections(news.sections);
    this.showEnding();
    this.announce();
    this.showAge();
    if (!run) return;
    run.alarms = this.alarms.slice(0, 50);
    tail.add(node === shownNode.name ? news.rows : { ...news.rows, values: [], timings: [] });
    if (!document.hidden && (Object.keys(news.rows).length || this.isUndrawn)) drawRun();
    this.isUndrawn = document.hidden;
  }

  readIfDue() {
    const { reading } = this;
    const waited_ms = performance.now() - reading.endedAt;
    const hasDoubled = run && tail.firstOpenStep(0) > 2 * run.last_step;
    const isDue = reading.isWanted || hasDoubled ? waited_ms > reading.took_ms : this.isStale && waited_ms > WAITS_PER_READING * reading.took_ms;
    if (isDue && !reading.isUnderWay && !(document.hidden && run)) this.read();
  }

  async read() {
    const began = performance.now();
    Object.assign(this.reading, { isUnderWay: true, isWanted: false });
    this.isStale = false;
    try {
      const { sections, marks, ...next } = JSON.parse(await ask("data", PATIENCE_MS));
      Object.assign(this.reading, { took_ms: performance.now() - began });
      await pointerIsUp();
      const { where, "alarm-list": alarmList, ...others } = sections; // the news has later ones of these two
      showSections(others);
      this.showEnding();
      if (!run) this.marks = { ...marks, alarms: this.marks.alarms };
      tail.forget(Object.keys(ROW_KEYS), next.last_step - 100);
      this.readingError = null;
      await show(next);
    } catch (error) {
      complain((this.readingError = error));
      this.reading.isWanted = true;
    }
    Object.assign(this.reading, { isUnderWay: false, endedAt: performance.now() });
  }

  // The heading comes with the whole run, which may take long to read.
  showEnding() {
    for (const id of ["state", "outcome"]) Object.assign(byId(id), { textContent: this.news[id], className: `badge ${this.news[id]}` });
    byId("outcome").parentElement.hidden = this.news.outcome === "live";
  }

  announce() {
    const fresh = this.alarms.length - this.seenAlarms;
    const newest = this.alarms.reduce((last, alarm) => (alarm.time_ns >= last.time_ns ? alarm : last), this.alarms[0]);
    const hasEndedBadly = ["failed", "killed"].includes(this.news.outcome);
    const alarms = fresh > 0 && `${fresh} new alarm${fresh > 1 ? "s" : ""}`;
    const sign = alarms || (this.news.is_stalled && "Stalled") || (hasEndedBadly && this.news.outcome);
    document.title = sign ? `⚠ ${sign} · ${this.title}` : this.title;
    byId("banner").hidden = !(alarms || this.news.is_stalled);
    byId("banner").textContent = alarms ? `${alarms}: ${newest.headline}` : "A step is taking far longer than usual.";
  }

  showAge() {
    if (!this.news) return;
    const seconds = Math.max(Math.round((Date.now() - this.newestAt) / 1000), 0);
    const age = seconds < 120 ? `${seconds} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
    const step = tail.lastSteps.size ? Math.max(...tail.lastSteps.values()) : run?.last_step;
    const read = run && step > run.last_step ? ` The summary, the findings and the heat map are as of step ${count(run.last_step)}.` : "";
    byId("age").textContent = `The newest data${step >= 0 ? `, of step ${count(step)},` : ""} are ${age} old.${read}`;
  }
}
